/* Plays one episode with a file of `mqrl export`, under ONNX Runtime. docs/policies.md shows how to build it.
 *
 *     run_policy policy.onnx < observations
 *
 * Each step reads the numbers of every input but `state`, in the order that `mqrl export` lists them, and
 * prints the action's numbers on one line. In your own program, write to in.data and read from out.data.
 */
#include <onnxruntime_c_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PORTS = 64, MAX_AXES = 8 };

/* The model's inputs or its outputs, each with a tensor for a batch of one. */
typedef struct {
    size_t count, sizes[MAX_PORTS];
    char *names[MAX_PORTS];
    ONNXTensorElementDataType types[MAX_PORTS];
    OrtValue *tensors[MAX_PORTS];
    void *data[MAX_PORTS];
} Ports;

/* The dtypes that this example reads and prints. */
#define EACH_TYPE(DO)                                                                                        \
    DO(FLOAT, float) DO(DOUBLE, double) DO(BOOL, uint8_t) DO(UINT8, uint8_t) DO(INT8, int8_t)                \
    DO(INT32, int32_t) DO(INT64, int64_t)
#define SET(NAME, TYPE) case ONNX_TENSOR_ELEMENT_DATA_TYPE_##NAME: ((TYPE *)ports->data[n])[i] = (TYPE)x; return;
#define GET(NAME, TYPE) case ONNX_TENSOR_ELEMENT_DATA_TYPE_##NAME: return (double)((TYPE *)ports->data[n])[i];

static const OrtApi *ort;

static void fail(const char *why) {
    fprintf(stderr, "run_policy: %s\n", why);
    exit(1);
}

static void check(OrtStatus *status) {
    if (status) fail(ort->GetErrorMessage(status));
}

static void set(Ports *ports, size_t n, size_t i, double x) {
    switch (ports->types[n]) {
        EACH_TYPE(SET)
        default: fail("a port has a dtype that EACH_TYPE lacks");
    }
}

static double get(const Ports *ports, size_t n, size_t i) {
    switch (ports->types[n]) {
        EACH_TYPE(GET)
        default: abort(); /* open_ports has refused it */
    }
}

/* Makes a tensor of zeros for each port. Zeros are the state with which an episode starts. */
static void open_ports(OrtSession *session, OrtAllocator *memory, int inputs, Ports *ports) {
    check((inputs ? ort->SessionGetInputCount : ort->SessionGetOutputCount)(session, &ports->count));
    if (ports->count > MAX_PORTS) fail("the model has more than MAX_PORTS ports");
    for (size_t n = 0; n < ports->count; n++) {
        OrtTypeInfo *about;
        const OrtTensorTypeAndShapeInfo *tensor;
        int64_t shape[MAX_AXES];
        size_t axes;
        check((inputs ? ort->SessionGetInputName : ort->SessionGetOutputName)(session, n, memory, &ports->names[n]));
        check((inputs ? ort->SessionGetInputTypeInfo : ort->SessionGetOutputTypeInfo)(session, n, &about));
        check(ort->CastTypeInfoToTensorInfo(about, &tensor));
        check(ort->GetTensorElementType(tensor, &ports->types[n]));
        check(ort->GetDimensionsCount(tensor, &axes));
        if (axes > MAX_AXES) fail("a port has more than MAX_AXES axes");
        check(ort->GetDimensions(tensor, shape, axes));
        ort->ReleaseTypeInfo(about);

        shape[0] = 1; /* the batch */
        ports->sizes[n] = 1;
        for (size_t axis = 0; axis < axes; axis++) ports->sizes[n] *= (size_t)shape[axis];
        check(ort->CreateTensorAsOrtValue(memory, shape, axes, ports->types[n], &ports->tensors[n]));
        check(ort->GetTensorMutableData(ports->tensors[n], &ports->data[n]));
        for (size_t i = 0; i < ports->sizes[n]; i++) set(ports, n, i, 0);
    }
}

static void close_ports(OrtAllocator *memory, Ports *ports) {
    for (size_t n = 0; n < ports->count; n++) {
        ort->ReleaseValue(ports->tensors[n]);
        check(ort->AllocatorFree(memory, ports->names[n]));
    }
}

/* Fills the first `count` inputs from standard input. Returns 0 if that has ended. */
static int read_step(Ports *in, size_t count) {
    for (size_t n = 0; n < count; n++) {
        for (size_t i = 0; i < in->sizes[n]; i++) {
            double x;
            int found = scanf("%lf", &x);
            if (found == EOF && n == 0 && i == 0) return 0;
            if (found != 1) fail("a step lacks a number");
            set(in, n, i, x);
        }
    }
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 2) fail("give the path of an exported policy");
    if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) fail("the library is older than its header");
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtAllocator *memory;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "policy", &env));
    check(ort->DisableTelemetryEvents(env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->CreateSession(env, argv[1], options, &session));
    check(ort->GetAllocatorWithDefaultOptions(&memory));

    Ports in, out;
    open_ports(session, memory, 1, &in);
    open_ports(session, memory, 0, &out);
    /* In a policy with memory, that is the last input and the last output. */
    const size_t state = in.count - 1, next_state = out.count - 1;
    const size_t remembers = strcmp(in.names[state], "state") == 0;

    while (read_step(&in, in.count - remembers)) {
        check(ort->Run(session, NULL, (const char *const *)in.names, (const OrtValue *const *)in.tensors, in.count,
                       (const char *const *)out.names, out.count, out.tensors));
        if (remembers) memcpy(in.data[state], out.data[next_state], in.sizes[state] * sizeof(float));
        for (size_t n = 0; n < out.count - remembers; n++) {
            for (size_t i = 0; i < out.sizes[n]; i++) printf(n || i ? " %.9g" : "%.9g", get(&out, n, i));
        }
        putchar('\n');
        fflush(stdout);
    }

    close_ports(memory, &in);
    close_ports(memory, &out);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}

/* A cart and pole with the physics of CartPole-v1, which trains through `mqrl gateway`.
 *
 *     cc -O2 -o cartpole_sim examples/cartpole_sim.c -lzmq -lm
 *     mqrl train examples/cartpole_sim.toml --target-return 475 &
 *     ./cartpole_sim [-n CARTS] [-k FILE.key] [-s SEED] [-p EPISODES] [ADDRESS]
 *
 * It ends when the run does. With -p, each cart plays so many episodes without training, and it prints
 * their mean return. It needs only libzmq: the little msgpack that the protocol takes is written out here.
 */
#define _XOPEN_SOURCE 700
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <zmq.h>

enum { MAX_CARTS = 1024, MAX_STEPS = 500, RESEND_MS = 1000, MAX_SILENCES = 60 };

static void fail(const char *what, const char *why) {
    fprintf(stderr, "cartpole_sim: %s: %s\n", what, why);
    exit(1);
}

/* ---- The simulator ---- */

typedef enum { OPEN, STEP, TERMINATED, TRUNCATED, RESTING } Next;

typedef struct {
    double x, speed, angle, spin;
    int steps, episodes;
    uint64_t episode; /* the gateway's id */
    Next next;        /* what to tell the gateway */
} Cart;

static void reset(Cart *cart) {
    double *state[] = {&cart->x, &cart->speed, &cart->angle, &cart->spin};
    for (int n = 0; n < 4; n++) *state[n] = 0.1 * drand48() - 0.05;
    cart->steps = 0;
    cart->next = OPEN;
}

static void push(Cart *cart, int right) {
    const double gravity = 9.8, pole_kg = 0.1, total_kg = 1.1, half_pole_m = 0.5, tick_s = 0.02;
    double sine = sin(cart->angle), cosine = cos(cart->angle);
    double drive = ((right ? 10 : -10) + pole_kg * half_pole_m * cart->spin * cart->spin * sine) / total_kg;
    double turn = (gravity * sine - cosine * drive) /
                  (half_pole_m * (4.0 / 3 - pole_kg * cosine * cosine / total_kg));
    cart->x += tick_s * cart->speed;
    cart->speed += tick_s * (drive - pole_kg * half_pole_m * turn * cosine / total_kg);
    cart->angle += tick_s * cart->spin;
    cart->spin += tick_s * turn;
    int fallen = fabs(cart->x) > 2.4 || fabs(cart->angle) > 12 * M_PI / 180;
    cart->steps++;
    cart->next = fallen ? TERMINATED : cart->steps == MAX_STEPS ? TRUNCATED : STEP;
}

/* ---- Writing msgpack ---- */

static uint8_t request[200 * (MAX_CARTS + 1)], *out;

static void put(int marker, uint64_t value, int bytes) {
    *out++ = (uint8_t)marker;
    while (bytes--) *out++ = (uint8_t)(value >> 8 * bytes);
}

static void put_map(int pairs) { put(0x80 | pairs, 0, 0); }
static void put_array(int items) { put(0xdc, (uint64_t)items, 2); }
static void put_bool(int value) { put(value ? 0xc3 : 0xc2, 0, 0); }
static void put_uint(uint64_t value) { put(0xcf, value, 8); }

static void put_float(double value) {
    float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, 4);
    put(0xca, bits, 4);
}

static void put_text(const char *text) {
    size_t size = strlen(text);
    put(0xd9, size, 1);
    memcpy(out, text, size);
    out += size;
}

/* ---- Reading msgpack: the types that a reply to these requests can hold ---- */

static uint8_t reply[400 * (MAX_CARTS + 1)], *in, *in_end;

static uint64_t take(int bytes) {
    uint64_t value = 0;
    if (in_end - in < bytes) fail("the reply", "it is cut short");
    while (bytes--) value = value << 8 | *in++;
    return value;
}

/* An integer or a flag, or the length of a map, an array or a string. Nil reads as 0. */
static uint64_t take_head(void) {
    int marker = (int)take(1);
    if (marker < 0x80) return (uint64_t)marker;
    if (marker < 0xc0) return (uint64_t)(marker & (marker < 0xa0 ? 0x0f : 0x1f));
    if (marker <= 0xc3) return marker == 0xc3;
    if (marker >= 0xcc && marker <= 0xcf) return take(1 << (marker - 0xcc));
    if (marker >= 0xd9 && marker <= 0xdb) return take(1 << (marker - 0xd9));
    if (marker >= 0xdc && marker <= 0xdf) return take(marker & 1 ? 4 : 2);
    fail("the reply", "it has a type that no action of a cart has");
    return 0;
}

static void take_text(char *text, size_t room) {
    size_t kept = 0;
    for (uint64_t left = take_head(); left; left--) {
        char letter = (char)take(1);
        if (kept + 1 < room) text[kept++] = letter;
    }
    text[kept] = 0;
}

/* The fields of a reply, or of one result in it. */
typedef struct {
    uint64_t seq, episode, action, results;
    char error[32], message[256];
} Fields;

static Fields results[MAX_CARTS];

static void take_fields(Fields *fields) {
    fields->seq = fields->results = 0;
    fields->error[0] = fields->message[0] = 0;
    for (uint64_t pairs = take_head(); pairs; pairs--) {
        char key[16];
        take_text(key, sizeof key);
        if (!strcmp(key, "error")) take_text(fields->error, sizeof fields->error);
        else if (!strcmp(key, "message")) take_text(fields->message, sizeof fields->message);
        else if (!strcmp(key, "seq")) fields->seq = take_head();
        else if (!strcmp(key, "episode")) fields->episode = take_head();
        else if (!strcmp(key, "action")) fields->action = take_head();
        else if (!strcmp(key, "envs")) {
            if ((fields->results = take_head()) > MAX_CARTS) fail("the reply", "it has too many results");
            for (uint64_t n = 0; n < fields->results; n++) take_fields(&results[n]);
        } else take_head();
    }
}

/* ---- The protocol ---- */

static void put_entry(const Cart *cart, int train) {
    int closing = cart->next == TERMINATED || cart->next == TRUNCATED;
    put_map(cart->next == OPEN ? 3 : 4 + closing);
    put_text("op"), put_text(cart->next == OPEN ? "open" : closing ? "close" : "step");
    put_text("obs"), put_array(4);
    put_float(cart->x), put_float(cart->speed), put_float(cart->angle), put_float(cart->spin);
    if (cart->next == OPEN) {
        put_text("train"), put_bool(train);
        return;
    }
    put_text("episode"), put_uint(cart->episode);
    put_text("reward"), put_float(1);
    if (closing) put_text("end"), put_text(cart->next == TERMINATED ? "terminated" : "truncated");
}

/* Sends the request until it is answered, and fills `results`. Returns 0 once the run has finished. */
static int exchange(void *socket, uint64_t seq) {
    for (int silences = 0; silences < MAX_SILENCES;) {
        Fields fields;
        int size;
        zmq_send(socket, request, (size_t)(out - request), ZMQ_DONTWAIT);
        while ((size = zmq_recv(socket, reply, sizeof reply, 0)) >= 0) {
            if ((size_t)size > sizeof reply) fail("the reply", "it is too large");
            in = reply, in_end = reply + size;
            take_fields(&fields);
            if (fields.seq == seq) break; /* any other is a late reply to an earlier request */
        }
        silences = size < 0 ? silences + 1 : 0;
        if (size < 0 || !strcmp(fields.error, "busy")) continue;
        if (!fields.error[0]) return 1;
        if (!strcmp(fields.error, "finished")) return 0;
        if (strcmp(fields.error, "too_fast")) fail(fields.error, fields.message);
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    }
    fail("no answer", "is a gateway there, and do the keys match?");
    return 0;
}

static void use_keys(void *socket, const char *path) {
    const int options[] = {ZMQ_CURVE_SERVERKEY, ZMQ_CURVE_PUBLICKEY, ZMQ_CURVE_SECRETKEY};
    char key[41];
    FILE *file = fopen(path, "r");
    if (!file) fail(path, "it cannot be read");
    for (int n = 0; n < 3; n++)
        if (fscanf(file, "%40s", key) != 1 || zmq_setsockopt(socket, options[n], key, strlen(key) + 1))
            fail(path, "it is not a client's .key file from `mqrl keys`");
    fclose(file);
}

int main(int argc, char **argv) {
    static Cart carts[MAX_CARTS];
    void *socket = zmq_socket(zmq_ctx_new(), ZMQ_DEALER);
    int count = 32, to_play = 0, resend_ms = RESEND_MS, copies = 16;
    srand48(time(NULL) ^ (long)getpid() << 16);
    for (int option; (option = getopt(argc, argv, "n:k:s:p:")) != -1;) {
        if (option == 'n') count = atoi(optarg);
        else if (option == 'k') use_keys(socket, optarg);
        else if (option == 's') srand48(atol(optarg));
        else if (option == 'p') to_play = atoi(optarg);
        else fail("usage", "cartpole_sim [-n CARTS] [-k FILE.key] [-s SEED] [-p EPISODES] [ADDRESS]");
    }
    if (count < 1 || count > MAX_CARTS) fail("-n", "it takes 1 to 1024 carts");
    const char *address = optind < argc ? argv[optind] : "tcp://127.0.0.1:5555";
    zmq_setsockopt(socket, ZMQ_RCVTIMEO, &resend_ms, sizeof resend_ms);
    zmq_setsockopt(socket, ZMQ_SNDHWM, &copies, sizeof copies);
    if (zmq_connect(socket, address)) fail(address, zmq_strerror(zmq_errno()));

    char name[41], unused[41]; /* a fresh key makes a name that no other client has or can guess */
    if (zmq_curve_keypair(name, unused)) snprintf(name, sizeof name, "%lx-%x", (long)time(NULL), getpid());
    for (int n = 0; n < count; n++) reset(&carts[n]);

    long episodes = 0, steps = 0, lost = 0;
    for (uint64_t seq = 1, playing = (uint64_t)count; playing; seq++) {
        out = request;
        put_map(4);
        put_text("v"), put_uint(1);
        put_text("seq"), put_uint(seq);
        put_text("client"), put_text(name);
        put_text("envs"), put_array((int)playing);
        for (int n = 0; n < count; n++)
            if (carts[n].next != RESTING) put_entry(&carts[n], !to_play);
        if (!exchange(socket, seq)) break;

        Fields *result = results;
        for (Cart *cart = carts; cart < carts + count; cart++) {
            if (cart->next == RESTING) continue;
            if (!strcmp(result->error, "unknown_episode")) { /* the gateway has restarted */
                lost++;
                reset(cart);
            } else if (result->error[0]) {
                fail(result->error, result->message);
            } else if (cart->next == OPEN || cart->next == STEP) {
                cart->episode = result->episode;
                push(cart, result->action == 1);
            } else {
                episodes++, steps += cart->steps;
                reset(cart);
                if (++cart->episodes == to_play) cart->next = RESTING, playing--;
            }
            result++;
        }
    }
    printf("%ld episodes, with a mean return of %.1f; %ld more were lost with a gateway.\n", episodes,
           episodes ? (double)steps / (double)episodes : 0.0, lost);
    return 0;
}

#!/usr/bin/env bash
# One mqrl run on Slurm. This job is the learner, and it submits the same script as an array of collectors.
#
#   sbatch train.sbatch TARGET [the options of mqrl init]
#   COLLECTORS="--array=1-32 --partition=spot" sbatch --gres=gpu:1 train.sbatch TARGET --ship . --run NAME
#
# Submit it from a folder that all nodes share, with mqrl on PATH. docs/hosts.md has the rest.
#
# The learner's job. Options of sbatch override these.
#SBATCH --job-name=mqrl --cpus-per-task=2 --mem=8G --time=4:00:00
#SBATCH --requeue --signal=B:USR1@60 --open-mode=append --export=ALL
#
# The collectors' array. Options in the variable COLLECTORS override these.
#COLLECTORS --array=1-8 --cpus-per-task=4 --mem=8G --time=4:00:00 --nice=10
#COLLECTORS --requeue --signal=B:USR1@60 --open-mode=append --export=ALL

CHECK_EVERY_S=${CHECK_EVERY_S:-120} # how often each job asks Slurm about the others

# SLURM_JOB_ID will not do for a task of an array, as that of the last task also names the whole array.
self=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
self=${self:-${SLURM_JOB_ID:?Submit this script with sbatch.}}

signal='' roles=() pending_checks=0
trap 'signal=${signal:-USR1}' USR1
trap 'signal=TERM' TERM

say() { echo "job $self: $*" >&2; }

start() {
    mqrl "$@" &
    roles+=($!)
}

has_finished() { mqrl status --json | grep -q '"state": *"finished"'; }

# Waits for the first role, and returns its exit status. It stops all roles early on a signal, if one of the
# others fails, or if the command $1 does.
supervise() {
    local check=$1 next_check=$((SECONDS + CHECK_EVERY_S)) failure=0 status n
    while [[ -z $signal ]] && ((!failure)) && kill -0 "${roles[0]}" 2>/dev/null; do
        sleep 1
        for n in "${!roles[@]}"; do
            if ((n)) && ! kill -0 "${roles[n]}" 2>/dev/null; then
                wait "${roles[n]}" || failure=$?
                unset 'roles[n]'
            fi
        done
        if ((SECONDS >= next_check)); then
            next_check=$((SECONDS + CHECK_EVERY_S))
            "$check" || failure=$?
        fi
    done
    if [[ -z $signal ]] && ((!failure && ${#roles[@]} > 1)) && has_finished; then
        while [[ -z $signal ]] && kill -0 "${roles[@]}" 2>/dev/null; do sleep 1; done # for the last evaluation
    fi
    # Not TERM, since Slurm may have sent one, and mqrl takes a second for an order to stop without saving.
    kill -USR1 "${roles[@]}" 2>/dev/null
    while kill -0 "${roles[@]}" 2>/dev/null; do sleep 0.2; done
    wait "${roles[0]}"
    status=$? roles=()
    return $((failure ? failure : status))
}

# If this job was interrupted but not cancelled, puts it back in the queue. Returns whether it will go on.
requeue() {
    local job
    trap '' TERM # which requeueing brings on
    # With no answer there is no telling, and the other jobs find out at their next check.
    job=$(scontrol --oneliner show job "$self") || { [[ -n $signal ]] && return 0 || return 1; }
    # Slurm signals a job's processes one by one, so a role may end of a TERM that has yet to reach this script.
    [[ $job == *" JobState=RUNNING "* ]] || signal=${signal:-TERM}
    if [[ -z $signal ]]; then
        return 1
    elif [[ $job =~ \ Restarts=([0-9]+) ]] && ((BASH_REMATCH[1] > ${SLURM_RESTART_COUNT:-0})); then
        say "Slurm has requeued it."
    elif [[ $signal == USR1 || $job =~ \ (Reason=TimeLimit|PreemptTime=[0-9]) ]]; then
        say "Requeueing."
        scontrol requeue "$self"
    else
        return 1
    fi
}

# Prints the id and state of this user's jobs. It fails if Slurm does not answer.
queue() { squeue --all --array --noheader --user="$UID" --format='%i %T' "$@"; }

has_learner() {
    local jobs
    jobs=$(queue) || return 0
    case $(awk -v job="$MQRL_LEARNER_JOB" '$1 == job { print $2 }' <<<"$jobs") in
        '') say "The learner's job has ended." && return 1 ;;
        PENDING) pending_checks=$((pending_checks + 1)) ;;
        *) pending_checks=0 ;;
    esac
    if ((pending_checks == 3)); then
        say "The learner's job is still in the queue, and may need these CPUs. This task will follow it."
        signal=${signal:-USR1}
    fi
    return 0
}

collect() {
    has_learner || return 0
    start collector --count auto
    supervise has_learner
    local status=$?
    requeue && scontrol update JobId="$self" Dependency="after:$MQRL_LEARNER_JOB"
    return $status
}

has_collectors() {
    local jobs
    jobs=$(queue --name="$array") || return 0
    [[ -n $jobs ]] || has_finished || { say "Every collector has ended. Their logs say why." && return 1; }
}

submit_collectors() (
    [[ -z $(queue --name="$array") ]] || return 0 # they have outlived this job's last start
    read -ra options <<<"${COLLECTORS:-}"
    account=${SLURM_JOB_ACCOUNT:+#SBATCH --account=$SLURM_JOB_ACCOUNT}
    # What describes this job must not pass for a description of theirs.
    for name in "${!SLURM_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done
    unset CUDA_VISIBLE_DEVICES MQRL_HTTP TMPDIR
    {
        printf '#!/usr/bin/env bash\n%s\n' "$account"
        sed -e '/^#SBATCH/d' -e 's/^#COLLECTORS/#SBATCH/' "$0"
    } | MQRL_LEARNER_JOB=$self sbatch "${options[@]}" --job-name="$array"
)

train() {
    # A requeued job must not record the run again, which would bring in edits and restart its minutes.
    if [[ ${SLURM_RESTART_COUNT:-0} == 0 || ! -e $recorded ]]; then
        start init "$@"
        supervise true && : >"$recorded" || return
    fi
    [[ -z $signal ]] && submit_collectors || return
    start learner
    MQRL_HTTP='' start autoscaler
    mqrl config | sed -n '/^\[eval\]/,/^$/p' | grep -qx 'enabled = false' || MQRL_HTTP='' start evaluator
    supervise has_collectors
}

lead() {
    array=mqrl-collectors-$self recorded=.mqrl-$self
    export MQRL_RUN=${MQRL_RUN:-slurm-$self} MQRL_REDIS=${MQRL_REDIS:-shared}
    local word before='' status
    for word in "$@"; do # every role needs these three, and not only init
        [[ $before =~ ^--(run|store|redis)$ ]] && word=$before=$word
        [[ $word =~ ^--(run|store|redis)=(.*) ]] && export "MQRL_${BASH_REMATCH[1]^^}=${BASH_REMATCH[2]}"
        before=$word
    done

    train "$@"
    status=$?
    requeue && return 0
    rm -f "$recorded"
    if [[ -z $signal ]] && ((status == 0 || status == 3)); then
        scancel --user="$UID" --name="$array" --state=PENDING # the others end as the run has finished
    else
        scancel --user="$UID" --name="$array"
    fi
    return $status
}

if [[ -n ${MQRL_LEARNER_JOB:-} ]]; then collect; else lead "$@"; fi

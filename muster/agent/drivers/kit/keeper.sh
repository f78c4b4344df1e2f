# Does inside a container what a supervisor does on a host. Any POSIX shell can run it.
#
#   run COMMAND...             the container's first process
#   notice SIGNAL [HOOK...]    signals that command, once, after running the pod's own preStop hook
#   notice-first SIGNAL [...]  the same, where the image's entrypoint is the first process
#   dump                       has its Python processes print their stacks, then kills it
#
# shellcheck shell=sh
reports=/muster/reports

run() {
  ulimit -S -c 0 # or a dump would leave a core as large as the model
  exec 2>&1
  trap : TERM # the kubelet's; the command has had its notice by then
  [ -z "${MUSTER_RELAY-}" ] || relay_for_ever &
  # Not in the background, where it would ignore SIGINT.
  /bin/sh "$0" become "$@"
  code=$?
  [ -z "${MUSTER_RELAY-}" ] || relay
  exit $code
}

become() {
  echo $$ >"$reports/.pid"
  eval "${MUSTER_PRELUDE-}"
  unset MUSTER_PRELUDE MUSTER_RELAY
  export PYTHONPATH="/muster/kit/runtime.zip${PYTHONPATH:+:$PYTHONPATH}"
  exec "$@"
}

# In a pod, muster_runtime's reports reach the agent through the log.
relay() {
  for file in "$reports"/[0-9]*.json; do
    [ -f "$file" ] || continue
    read -r report <"$file"
    printf '\036muster-report %s\n' "$report"
  done
}

relay_for_ever() {
  pause=1 last=
  while sleep $pause; do
    now=$(relay)
    [ "$now" != "$last" ] || continue
    relay
    last=$now pause=$((pause < 5 ? pause + 1 : 5))
  done
}

# Prints one field of a process's status.
field() {
  while read -r name value _; do
    [ "$name" != "$2:" ] || echo "$value"
  done <"/proc/$1/status"
} 2>/dev/null

children() {
  for status in /proc/[0-9]*/status; do
    while read -r name value _; do
      case $name in
        State:) [ "$value" != Z ] || break ;;
        Pid:) pid=$value ;;
        PPid:) [ "$value" != "$1" ] || echo "$pid"; break ;;
      esac
    done <"$status"
  done
} 2>/dev/null

# Children first.
tree() {
  for child in $(children "$1"); do (tree "$child"); done
  echo "$1"
}

is_alive() {
  case $(field "$1" State) in "" | Z) return 1 ;; esac
}

would_only_die() {
  case $(readlink "/proc/$1/exe") in
    */sh | */ash | */bash | */busybox | */dash | */ksh | */zsh) ;;
    *) return 1 ;;
  esac
  case $signal in HUP) bit=0 ;; INT) return ;; QUIT) bit=2 ;; USR1) bit=9 ;; USR2) bit=11 ;; *) bit=14 ;; esac
  caught=$(field "$1" SigCgt)
  caught=$((0x0${caught#????????}))
  # Shells catch SIGINT of their own accord, and bash catches every fatal signal to run an EXIT trap.
  [ $((caught >> bit & 1)) = 0 ] || [ $((caught >> 30 & 1)) = 1 ]
}

# The topmost process, looking through shells that have no trap for the signal.
targets() {
  workers=
  for child in $(would_only_die "$1" && children "$1"); do
    # In `train | tee log`, signalling tee would break the trainer's pipe before it has saved.
    case $(field "$child" Name) in
      awk | cat | gawk | grep | mawk | sed | tee | tr | ts) ;;
      *) workers="$workers $child" ;;
    esac
  done
  for worker in $workers; do (targets "$worker"); done
  [ -n "$workers" ] || echo "$1"
}

give_notice() {
  top=$1 signal=${2#SIG}
  shift 2
  mkdir "$reports/.noticed" 2>/dev/null || return 1
  "$@"
  chosen=$(targets "$top")
  # shellcheck disable=SC2086
  kill -s "$signal" $chosen
}

# A shell that goes on after what it ran has obeyed the signal gets it too.
see_it_out() {
  for pid in $chosen; do
    while is_alive "$pid"; do sleep 1; done
  done
  sleep 1
  kill -s "$signal" "$top"
}

command_pid() {
  until [ -s "$reports/.pid" ]; do sleep 1; done
  cat "$reports/.pid"
}

dump() {
  top=$(command_pid)
  all=$(tree "$top")
  # shellcheck disable=SC2086
  kill -s STOP $all
  sleep 1 # until every node's ranks are frozen, or the others would show only this one's death
  printf '\nmuster: this replica is hung; the stacks of its Python processes follow\n' >>"/proc/$top/fd/2"
  for pid in $all; do
    case $(readlink "/proc/$pid/exe") in
      */python*) kill -s ABRT "$pid" && kill -s CONT "$pid" && sleep 1 ;;
    esac
  done
  # shellcheck disable=SC2086
  kill -s KILL $all
}

action=$1
shift
case $action in
  run | become | dump) "$action" "$@" ;;
  notice) if give_notice "$(command_pid)" "$@"; then (see_it_out) </dev/null >/dev/null 2>&1 & fi ;;
  # The kubelet signals the first process as soon as this returns.
  notice-first) if give_notice 1 "$@"; then see_it_out; fi ;;
esac

# Times the stages of a script, and of the scripts that it calls. The outermost prints the table.
# Call these functions as plain commands: under `if` or `||`, bash would ignore errors inside them.

failed=0

minutes() { printf '%3d:%02d' $(($1 / 60)) $(($1 % 60)); }

print_times() {
  { echo && cat "$LOCKSTEP_STAGE_TIMES" && echo "$(minutes $SECONDS)  in all"; } >&2
  rm "$LOCKSTEP_STAGE_TIMES"
}

if [[ -z ${LOCKSTEP_STAGE_TIMES:-} ]]; then
  LOCKSTEP_STAGE_TIMES=$(mktemp)
  export LOCKSTEP_STAGE_TIMES
  trap print_times EXIT
fi

# check NAME COMMAND...: a stage whose failure sets `failed`, and lets the script go on.
check() {
  local start=$SECONDS verdict=""
  echo "== $1" >&2
  set +e
  (
    set -e
    unset LOCKSTEP_STAGE_TIMES
    "${@:2}"
  )
  (($? == 0)) || { failed=1 && verdict=": FAILED"; }
  set -e
  echo "$(minutes $((SECONDS - start)))  $1$verdict" | tee -a "$LOCKSTEP_STAGE_TIMES" >&2
}

# prepare NAME COMMAND...: a stage without which the script cannot go on.
prepare() {
  local before=$failed
  failed=0
  check "$@"
  ((failed == 0)) || exit 1
  failed=$before
}

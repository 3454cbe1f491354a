# The set-up that run, test and lint share. Its functions print to standard error alone, read no
# standard input, and take turns with other processes that call them.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
build=$(realpath -m "${LOCKSTEP_BUILD_DIR:-$root/build}")
cache=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/lockstep
venv=$cache/venv

say() { echo "lockstep: $*" >&2; }

# exclusively FOLDER COMMAND...
exclusively() {
  mkdir -p "$1"
  (
    flock --nonblock 9 || { say "waiting for another set-up in $1" && flock 9; }
    "${@:2}" 9<&-
  ) 9<"$1" </dev/null >&2
}

# listed_packages LIST...: the names in scripts/packages/LIST.txt.
listed_packages() {
  local list
  for list; do sed 's/#.*//; /^ *$/d' "$root/scripts/packages/$list.txt"; done
}

missing_packages() {
  local wanted installed
  mapfile -t wanted < <(listed_packages "$@")
  installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' "${wanted[@]}" \
    2>/dev/null | sed -n 's/^installed //p' || true)
  printf '%s\n' "${wanted[@]}" | grep -vxF -e "$installed" || true
}

install_missing_packages() {
  local missing apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0
  say "installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || { say "that needs root or sudo" && return 1; }
    apt=(sudo "${apt[@]}")
  fi
  # One broken source fails the update, though the others may have all that we need.
  "${apt[@]}" update || say "apt-get update failed; trying with the lists that there are"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

# install_packages LIST...
install_packages() {
  if command -v apt-get >/dev/null; then
    exclusively "$root/scripts/packages" install_missing_packages "$@"
  elif [[ ! -e $build/build.ninja ]]; then
    say "this system has no apt-get; install its equivalents of" $(listed_packages "$@")
  fi
}

# False also for a build folder that was copied from elsewhere, or made by another generator.
is_configured() {
  [[ -e $build/build.ninja ]] &&
    grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "$build/CMakeCache.txt"
}

# What decides which plugins are built. CMake does not look for them again by itself.
optional_tools() {
  command -v nvcc || true
  echo "${CUDAToolkit_ROOT-}:${CUDA_PATH-}:${CMAKE_PREFIX_PATH-}"
  realpath -eq /usr/local/cuda/bin/nvcc /usr/{,local/,local/cuda/}include/{gloo/config.h,nccl.h} || true
}

# Keeps the folder's preset and settings.
notice_new_tools() {
  ! optional_tools | cmp -s - "$build/optional-tools.txt" || return 0
  cmake "$build" --log-level=WARNING >/dev/null
  optional_tools >"$build/optional-tools.txt"
}

# configure PRESET [CMAKE_ARGUMENT...]
configure() {
  local fresh=()
  is_configured || fresh=(--fresh)
  cmake -S "$root" -B "$build" --preset "$1" --log-level=WARNING "${fresh[@]}" "${@:2}"
  optional_tools >"$build/optional-tools.txt"
}

# A dry run would stop at CMake's look for new source files, so that is done first. Given its own
# file by an absolute path, ninja then does not look again.
is_up_to_date() {
  ninja -C "$build" build.ninja >/dev/null 2>&1 &&
    [[ $(ninja -C "$build" -f "$build/build.ninja" -n "$@" 2>&1) == *"no work to do"* ]]
}

# build_targets TARGET...: prints nothing if they are up to date.
build_targets() {
  ! is_up_to_date "$@" || return 0
  say "building in $build"
  ninja -C "$build" "$@"
}

build_cli() {
  is_configured || configure release
  notice_new_tools
  build_targets lockstep_program
}

# build_for_tests PYTHON TARGET...: with "" for PYTHON, the build folder keeps the one that it has.
build_for_tests() {
  configure test -DLOCKSTEP_CUDA="${LOCKSTEP_CUDA:-AUTO}" ${1:+"-DLOCKSTEP_PYTHON=$1"} >/dev/null
  build_targets "${@:2}"
}

pinned_packages() { cat "$root"/tests/{requirements,constraints}.txt; }

venv_is_current() { [[ -x $venv/bin/python ]] && pinned_packages | cmp -s - "$venv/pinned.txt"; }

# Python compiles the few modules of torch that the tests import far sooner than pip would all.
pip_install() {
  [[ -x $venv/bin/python && -e $venv/bin/pip ]] || python3 -m venv --clear "$venv"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

update_venv() {
  ! venv_is_current || return 0
  say "installing tests/requirements.txt into $venv"
  pip_install --requirement "$root/tests/requirements.txt" \
    --constraint "$root/tests/constraints.txt"
  pinned_packages >"$venv/pinned.txt"
}

# So that a slip in formatting shows before gigabytes of torch have been fetched.
install_ruff() { venv_is_current || pip_install "$(pinned_packages | grep '^ruff==')"; }

prepare_venv() { exclusively "$cache" update_venv; }

prepare_environments() { "$root/scripts/environment" >/dev/null; }

# build_torch_plugin PYTHON [ARGUMENT...]: checkouts share its objects as in cmake/Toolchain.cmake.
build_torch_plugin() {
  exclusively "$build" env CCACHE_BASEDIR="$root" \
    CXXFLAGS="${CXXFLAGS:-} '-fmacro-prefix-map=$root/='" \
    "$1" -P "$root/python/lockstep/build_torch_plugin.py" --prefix "$build" \
    --build-folder "$build/torch-plugin" "${@:2}"
}

# Puts the grammar library into the build tree and the installation. It is the compiled module of
# llguidance's wheel, which exports a C interface. Without it, all but structured output works.
set(LLGUIDANCE_VERSION 1.9.1)  # pyproject.toml names it too.
set(llguidance_sha256_x86_64 131282df4f51cc55e938a7501789a51d2b3a25ab2abc7c6676b951ba908c924a)
set(llguidance_sha256_aarch64 1d5acd635baa804a161dd3ee4457c7b16eab29b2d7f5f01a93d661fb485f40b1)

set(LOCKSTEP_GRAMMAR_DIR lib/lockstep/grammar)
set(grammar_dir "${PROJECT_BINARY_DIR}/${LOCKSTEP_GRAMMAR_DIR}")
set(llguidance_module llguidance/_lib.abi3.so)
set(llguidance_license llguidance-${LLGUIDANCE_VERSION}.dist-info/licenses/LICENSE)

# llguidance_is_in(<folder> <result>): whether it has the pinned module, to the byte.
function(llguidance_is_in folder result)
  set(${result} FALSE PARENT_SCOPE)
  if(EXISTS "${folder}/${llguidance_module}" AND EXISTS "${folder}/${llguidance_license}")
    file(SHA256 "${folder}/${llguidance_module}" hash)
    if(hash STREQUAL "${llguidance_sha256_${CMAKE_SYSTEM_PROCESSOR}}")
      set(${result} TRUE PARENT_SCOPE)
    endif()
  endif()
endfunction()

# `pip install` has brought the package as a build requirement. Any other build downloads it.
function(llguidance_fetch)
  find_program(LOCKSTEP_PIP_PYTHON NAMES "${Python_EXECUTABLE}" "${LOCKSTEP_PYTHON}" python3 NO_CACHE)
  execute_process(COMMAND "${LOCKSTEP_PIP_PYTHON}" -c
    "import importlib.metadata as m; print(m.distribution('llguidance').locate_file(''), end='')"
    OUTPUT_VARIABLE folder ERROR_QUIET)
  llguidance_is_in("${folder}" found)
  set(download "${CMAKE_CURRENT_BINARY_DIR}/download")
  if(NOT found)
    set(folder "${download}")
    execute_process(COMMAND "${LOCKSTEP_PIP_PYTHON}" -m pip download --quiet --no-deps --no-input
      --disable-pip-version-check --only-binary :all: --retries 1 --timeout 20 --dest "${download}"
      --platform manylinux_2_31_${CMAKE_SYSTEM_PROCESSOR} llguidance==${LLGUIDANCE_VERSION}
      OUTPUT_QUIET ERROR_VARIABLE cause)
    file(GLOB wheel "${download}/*.whl")
    if(wheel)
      file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${download}"
           PATTERNS ${llguidance_module} ${llguidance_license})
      set(cause "the download does not have the pinned hash")
    endif()
    llguidance_is_in("${folder}" found)
  endif()
  if(found)
    foreach(file ${llguidance_module} ${llguidance_license})
      cmake_path(GET file PARENT_PATH parent)
      file(COPY "${folder}/${file}" DESTINATION "${grammar_dir}/${parent}")
    endforeach()
  else()
    message(WARNING "Structured output is left out, since pip could not get llguidance: ${cause}")
  endif()
  file(REMOVE_RECURSE "${download}")
endfunction()

llguidance_is_in("${grammar_dir}" has_llguidance)
if(NOT has_llguidance)
  llguidance_fetch()
endif()
foreach(file ${llguidance_module} ${llguidance_license})
  cmake_path(GET file PARENT_PATH parent)
  install(FILES "${grammar_dir}/${file}" DESTINATION "${LOCKSTEP_GRAMMAR_DIR}/${parent}" OPTIONAL)
endforeach()

# The module names parts of Python that its C interface never uses, and the loader insists on them.
# host.so defines those names for the module alone, so that a process needs no Python. It loads the
# module as an auxiliary filter, which unlike a needed library may be missing at either time.
file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/llguidance_imports.txt" imports REGEX "^[^#]")
list(JOIN imports " " imports)
string(REPLACE " " ", " imports "${imports}")
file(CONFIGURE OUTPUT host.cpp CONTENT "extern \"C\" { char ${imports}; }\n")
add_library(llguidance_host MODULE "${CMAKE_CURRENT_BINARY_DIR}/host.cpp")
target_link_options(llguidance_host PRIVATE "LINKER:--auxiliary=_lib.abi3.so")
set_target_properties(llguidance_host PROPERTIES PREFIX "" OUTPUT_NAME host UNITY_BUILD OFF
  CXX_VISIBILITY_PRESET default EXPORT_COMPILE_COMMANDS OFF LIBRARY_OUTPUT_DIRECTORY "${grammar_dir}"
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/llguidance")
install(TARGETS llguidance_host LIBRARY DESTINATION ${LOCKSTEP_GRAMMAR_DIR})

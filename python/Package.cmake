# Builds the Python package's binding, the target lockstep_binding, and its type stub. The file that
# includes this one links the binding. That is CMakeLists.txt here, or scripts/gpu_check/binding.
if(NOT SKBUILD)
  set(Python_EXECUTABLE "${LOCKSTEP_PYTHON}")
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
lockstep_require(Python_FOUND python3-dev)
lockstep_check_requirements()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/binding/*.cpp")
nanobind_add_module(lockstep_binding NB_SUPPRESS_WARNINGS NB_DOMAIN lockstep ${sources})
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_include_directories(lockstep_binding PRIVATE "${CMAKE_CURRENT_LIST_DIR}")
target_compile_definitions(lockstep_binding PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
lockstep_export_only(lockstep_binding "PyInit__core")

set(package "${PROJECT_BINARY_DIR}/python/lockstep")
set_target_properties(lockstep_binding PROPERTIES OUTPUT_NAME _core UNITY_BUILD_BATCH_SIZE 0
                      LIBRARY_OUTPUT_DIRECTORY "${package}" INSTALL_RPATH "$ORIGIN/lib")

# The target _core makes both files of that name: the binding, and the stub that mypy reads.
nanobind_add_stub(_core MODULE _core OUTPUT "${package}/_core.pyi" PYTHON_PATH "${package}"
                  DEPENDS lockstep_binding)

if(SKBUILD)
  # In the wheel, the package's folder is the installation prefix.
  install(TARGETS lockstep_binding LIBRARY DESTINATION .)
  install(FILES "${package}/_core.pyi" DESTINATION .)
else()
  # The package is links to its sources, so with build/python on the path an edit needs no build.
  file(MAKE_DIRECTORY "${package}")
  file(GLOB links "${package}/*")
  foreach(link ${links})
    if(NOT EXISTS "${link}")  # Its source is gone, and the build must not write through it.
      file(REMOVE "${link}")
    endif()
  endforeach()
  file(GLOB entries CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/lockstep/*")
  foreach(target ${entries} "${PROJECT_BINARY_DIR}/bin")
    cmake_path(GET target FILENAME name)
    file(CREATE_LINK "${target}" "${package}/${name}" SYMBOLIC)
  endforeach()
endif()

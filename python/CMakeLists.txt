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

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NB_DOMAIN lockstep
  binding/arrays.cpp
  binding/engine.cpp
  binding/groups.cpp
  binding/interpreter.cpp
  binding/membership.cpp
  binding/module.cpp
  binding/protocol.cpp
  binding/requests.cpp
  binding/submission.cpp
  binding/values.cpp)
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_include_directories(_core PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(_core PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE lockstep::lockstep lockstep_protocol)
lockstep_export_only(_core "PyInit__core")
add_dependencies(_core lockstep-worker)

set(package "${PROJECT_BINARY_DIR}/python/lockstep")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}"
                                       INSTALL_RPATH "$ORIGIN/lib")

if(SKBUILD)
  # In the wheel, the package's folder is the installation prefix.
  install(TARGETS _core LIBRARY DESTINATION .)
else()
  # With build/python on the path, the package runs from its sources.
  file(GLOB entries CONFIGURE_DEPENDS lockstep/*)
  file(MAKE_DIRECTORY "${package}")
  foreach(target ${entries} "${PROJECT_BINARY_DIR}/bin")
    cmake_path(GET target FILENAME name)
    file(CREATE_LINK "${target}" "${package}/${name}" SYMBOLIC)
  endforeach()
endif()

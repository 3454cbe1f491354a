lockstep_module(engine EXCLUDE processes/worker_main.cpp
                DEPENDS lockstep_cpu lockstep_fields lockstep_worker)
target_compile_definitions(lockstep_engine PRIVATE
  LOCKSTEP_VERSION="${PROJECT_VERSION}"
  LOCKSTEP_WORKER_PATH="${LOCKSTEP_WORKER_DIR}/lockstep-worker")

lockstep_shared_library(lockstep FILE lockstep MODULES engine)
target_link_libraries(lockstep_lockstep_shared PUBLIC lockstep::comm)

add_executable(lockstep-worker processes/worker_main.cpp)
target_include_directories(lockstep-worker PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(lockstep-worker PRIVATE lockstep::lockstep)
set_target_properties(lockstep-worker PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${LOCKSTEP_WORKER_DIR}"
  INSTALL_RPATH "$ORIGIN/..")
install(TARGETS lockstep-worker DESTINATION ${LOCKSTEP_WORKER_DIR})

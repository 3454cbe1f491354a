# Plugins for the tests, each in a folder of its own so that nothing finds it by accident.
set(plugins "${CMAKE_CURRENT_BINARY_DIR}/plugins")
add_subdirectory("${PROJECT_SOURCE_DIR}/examples/store_backend" store_backend)
set_target_properties(store_backend relay_platform
                      PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${plugins}/example")
add_library(future_plugin MODULE future_plugin.cpp)
target_include_directories(future_plugin PRIVATE "${PROJECT_SOURCE_DIR}/include")
set_target_properties(future_plugin PROPERTIES PREFIX "" OUTPUT_NAME future
                      LIBRARY_OUTPUT_DIRECTORY "${plugins}/future")

add_library(comm_conformance STATIC conformance.cpp)
target_compile_options(comm_conformance PRIVATE -O1) # Its reference works element by element.
target_link_libraries(comm_conformance PUBLIC lockstep::comm lockstep_base)

add_executable(comm_rank rank_main.cpp)
target_link_libraries(comm_rank PRIVATE comm_conformance)

add_library(comm_job STATIC job.cpp)
target_link_libraries(comm_job PUBLIC comm_conformance test_support)

lockstep_test(comm SERIAL
  SOURCES coordinator_test.cpp group_test.cpp queue_test.cpp world_test.cpp
  DEPENDS comm_job)
add_dependencies(comm_test store_backend future_plugin)

# These reach into the library, and into the torch plugin.
lockstep_test(comm_guards
  SOURCES scoped_variables_test.cpp secret_test.cpp
  DEPENDS comm_job lockstep_comm)
target_include_directories(comm_guards_test PRIVATE "${PROJECT_SOURCE_DIR}/plugins")

if(TARGET gloo_plugin)
  add_dependencies(comm_guards_test gloo_plugin)
  add_dependencies(comm_test gloo_plugin)
  add_dependencies(comm_rank gloo_plugin)
endif()

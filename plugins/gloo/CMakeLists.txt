find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h)
find_library(GLOO_LIBRARY gloo)
if(NOT GLOO_INCLUDE_DIR OR NOT GLOO_LIBRARY)
  message(STATUS "Gloo was not found, so jobs cannot span hosts; install libgloo-dev for that")
  return()
endif()

# Gloo shares symbols with the copy inside libtorch, so nothing but this plugin may link it.
add_library(gloo_plugin MODULE adopted_pair.cpp connection.cpp gloo_transport.cpp)
target_include_directories(gloo_plugin PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_include_directories(gloo_plugin SYSTEM PRIVATE "${GLOO_INCLUDE_DIR}")
target_compile_options(gloo_plugin PRIVATE "-idirafter${CMAKE_CURRENT_SOURCE_DIR}/missing_headers")
target_link_libraries(gloo_plugin PRIVATE "${GLOO_LIBRARY}" Threads::Threads)
set_target_properties(gloo_plugin PROPERTIES PREFIX "" OUTPUT_NAME gloo
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${LOCKSTEP_PLUGIN_DIR}")
lockstep_export_only(gloo_plugin lockstep_plugin)
install(TARGETS gloo_plugin LIBRARY DESTINATION ${LOCKSTEP_PLUGIN_DIR})
add_dependencies(lockstep_program gloo_plugin)

include(Package.cmake)
target_link_libraries(lockstep_binding PRIVATE lockstep::lockstep lockstep_protocol lockstep_server)
add_dependencies(lockstep_binding lockstep-worker)

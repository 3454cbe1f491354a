lockstep_module(server DEPENDS lockstep_protocol lockstep::lockstep)
target_link_libraries(lockstep_server PRIVATE OpenSSL::SSL)

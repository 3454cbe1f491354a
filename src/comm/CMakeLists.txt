lockstep_module(comm DEPENDS lockstep_tensor)
target_link_libraries(lockstep_comm PRIVATE OpenSSL::Crypto)
lockstep_shared_library(comm FILE lockstep_comm MODULES tensor comm)

lockstep_module(weights DEPENDS lockstep_base lockstep::comm lockstep_tensor)
target_link_libraries(lockstep_weights PRIVATE CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(table/inspection.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

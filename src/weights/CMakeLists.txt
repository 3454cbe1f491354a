lockstep_module(weights
  SOURCES
    adapter_folder.cpp
    checkpoint.cpp
    checkpoint_source.cpp
    copy_plan.cpp
    dummy_source.cpp
    fused_experts.cpp
    http.cpp
    hub.cpp
    hub_cache.cpp
    hub_client.cpp
    inspection.cpp
    ledger.cpp
    loader.cpp
    model_folder.cpp
    names.cpp
    precision.cpp
    safetensors.cpp
    weight_io.cpp
    weight_table.cpp
  DEPENDS lockstep_base lockstep::comm)
target_link_libraries(lockstep_weights PRIVATE CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(inspection.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

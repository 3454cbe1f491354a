lockstep_module(weights
  SOURCES
    checkpoint.cpp
    checkpoint_source.cpp
    copy_plan.cpp
    dummy_source.cpp
    http.cpp
    hub.cpp
    hub_cache.cpp
    hub_client.cpp
    loader.cpp
    safetensors.cpp
  DEPENDS lockstep_base lockstep::comm)
target_link_libraries(lockstep_weights PRIVATE CURL::libcurl OpenSSL::Crypto)

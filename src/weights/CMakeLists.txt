lockstep_module(weights
  SOURCES
    checkpoint.cpp
    http.cpp
    hub.cpp
    hub_cache.cpp
    hub_client.cpp
    safetensors.cpp
  DEPENDS lockstep_tensor)
target_link_libraries(lockstep_weights PRIVATE CURL::libcurl OpenSSL::Crypto)

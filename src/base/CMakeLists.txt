lockstep_module(base
  SOURCES
    file.cpp
    file_stamp.cpp
    hash.cpp
    host.cpp
    io.cpp
    json.cpp
    json_codec.cpp
    log.cpp
    outlet.cpp
    plugins.cpp
    socket.cpp
    progress.cpp
    report_file.cpp
    request_fields.cpp
  DEPENDS fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(lockstep_base PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog
                                            PkgConfig::xxhash)

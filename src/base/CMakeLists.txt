lockstep_module(base DEPENDS Boost::headers fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(lockstep_base PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog
                                            PkgConfig::xxhash)

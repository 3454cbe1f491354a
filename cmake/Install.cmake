include(CMakePackageConfigHelpers)

install(DIRECTORY include/lockstep DESTINATION include)
install(FILES LICENSE DESTINATION share/doc/lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstepConfig.cmake
        DESTINATION lib/cmake/lockstep)
write_basic_package_version_file(lockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/lockstepConfigVersion.cmake" DESTINATION lib/cmake/lockstep)

include(CMakePackageConfigHelpers)

install(DIRECTORY include/lockstep DESTINATION include)
# Its sources, since it is built against the user's own torch.
install(DIRECTORY plugins/torch DESTINATION share/lockstep/plugins)
install(FILES LICENSE DESTINATION share/doc/lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstepConfig.cmake
        DESTINATION lib/cmake/lockstep)
write_basic_package_version_file(lockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/lockstepConfigVersion.cmake" DESTINATION lib/cmake/lockstep)

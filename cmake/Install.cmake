include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/headrace)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/headraceConfigVersion.cmake
                                 COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/headrace TYPE INCLUDE)
install(TARGETS headrace headrace_engine headrace_feed headrace_separate EXPORT headraceTargets)
install(EXPORT headraceTargets NAMESPACE headrace:: DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/headraceConfig.cmake ${CMAKE_CURRENT_LIST_DIR}/headraceBackends.cmake
              ${CMAKE_CURRENT_LIST_DIR}/headraceSeparate.cmake ${PROJECT_BINARY_DIR}/headraceConfigVersion.cmake
        DESTINATION ${package_dir})

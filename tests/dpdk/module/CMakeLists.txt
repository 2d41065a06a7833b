# modules.cpp loads two copies of this. Unlike copies of the plugin, they share one DPDK.
add_library(dpdk_module MODULE module.cpp)
set_target_properties(dpdk_module PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_definitions(dpdk_module PRIVATE HEADRACE_ASSERTIONS)
target_compile_options(dpdk_module PRIVATE -O0)
target_link_libraries(dpdk_module PRIVATE headrace::dpdk headrace_warnings)

file(CONFIGURE OUTPUT module_path.cpp CONTENT "extern \"C\" const char* const headrace_dpdk_module_path = \
\"${CMAKE_CURRENT_BINARY_DIR}/${CMAKE_SHARED_MODULE_PREFIX}dpdk_module${CMAKE_SHARED_MODULE_SUFFIX}\";\n")
target_sources(dpdk_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/module_path.cpp)
add_dependencies(dpdk_tests dpdk_module)

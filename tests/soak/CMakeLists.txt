# Only ./dev soak builds it.
add_executable(soak EXCLUDE_FROM_ALL main.cpp)
target_include_directories(soak PRIVATE ..)
target_link_libraries(soak PRIVATE headrace::auth headrace::engine headrace::feed headrace::tcp test_library
                                   headrace_warnings)
target_compile_definitions(soak PRIVATE HEADRACE_ASSERTIONS)
target_compile_options(soak PRIVATE ${HEADRACE_TEST_OPTIMISATION} -g1)
if(headrace_dpdk_FOUND)
  target_link_libraries(soak PRIVATE headrace::dpdk)
  target_compile_definitions(soak PRIVATE HEADRACE_TOOLS_DPDK)
endif()

# Only ./dev soak builds it. It is one translation unit, since the library's headers take most of the time.
add_executable(soak EXCLUDE_FROM_ALL main.cpp)
target_include_directories(soak PRIVATE ..)
target_compile_options(soak PRIVATE ${HEADRACE_TEST_OPTIMISATION} -g1)
target_link_libraries(soak PRIVATE headrace::auth headrace::feed headrace::tcp headrace_warnings)
if(headrace_dpdk_FOUND)
  target_link_libraries(soak PRIVATE headrace::dpdk)
  target_compile_definitions(soak PRIVATE HEADRACE_TOOLS_DPDK)
endif()

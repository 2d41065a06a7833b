# Software NICs for machines with none. README.md says how to use them.
add_library(soft_verbs_options INTERFACE)
target_include_directories(soft_verbs_options INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(soft_verbs_options INTERFACE headrace::rdma headrace_warnings)
# The library is loaded into programs that have no sanitizer, and its cost counts in a benchmark.
target_compile_options(soft_verbs_options INTERFACE -O2 -g1 -fno-sanitize=all)
target_link_options(soft_verbs_options INTERFACE -fno-sanitize=all LINKER:--as-needed)

file(GLOB sources CONFIGURE_DEPENDS network/*.cpp)
add_library(soft_verbs_network STATIC ${sources})
target_link_libraries(soft_verbs_network PUBLIC soft_verbs_options)

file(GLOB sources CONFIGURE_DEPENDS library/*.cpp)
add_library(soft_verbs_library MODULE ${sources})
target_link_libraries(soft_verbs_library PRIVATE soft_verbs_network)
if(headrace_cuda_FOUND)
  target_link_libraries(soft_verbs_library PRIVATE headrace::cuda)
  target_compile_definitions(soft_verbs_library PRIVATE SOFT_VERBS_HAS_GPU)
endif()
set_target_properties(soft_verbs_library PROPERTIES OUTPUT_NAME soft_verbs)
set_target_properties(soft_verbs_network soft_verbs_library PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
                                                                       CXX_VISIBILITY_PRESET hidden)

add_executable(soft_verbs launcher.cpp)
target_link_libraries(soft_verbs PRIVATE soft_verbs_network)
add_dependencies(soft_verbs soft_verbs_library)

if(NOT HEADRACE_BUILD_TESTS)
  return()
endif()

add_executable(verbs_tests rules.cpp)
target_link_libraries(verbs_tests PRIVATE test_support headrace::rdma)
add_dependencies(verbs_tests soft_verbs)
add_dependencies(tests verbs_tests)
add_test(NAME verbs.rules COMMAND soft_verbs $<TARGET_FILE:verbs_tests>)
set_tests_properties(verbs.rules PROPERTIES LABELS rdma TIMEOUT 300)

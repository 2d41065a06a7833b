set(HEADRACE_RDMA_TESTS all CACHE STRING "Which RDMA tests to run, since the guest is slow: all, short or none")

# Further arguments are suites of `run`. They share one boot of the guest, which needs every core.
function(headrace_add_rdma_test name)
  add_test(NAME rdma.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${ARGN})
  set_tests_properties(rdma.${name} PROPERTIES LABELS rdma TIMEOUT 900 SKIP_RETURN_CODE 77 RUN_SERIAL ON)
endfunction()

if(NOT headrace_rdma_FOUND)
  headrace_add_rdma_test(unbuilt unbuilt)
  return()
endif()

add_library(rdma_site OBJECT harness/site.cpp)
target_link_libraries(rdma_site PUBLIC test_support headrace::rdma)

foreach(name rdma rdma_tcp)
  add_executable(conformance_${name} ../backends/${name}.cpp)
  target_link_libraries(conformance_${name} PRIVATE backend_harness rdma_site suite_contracts suite_huge)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(rdma_tests ${sources} harness/exchange.cpp harness/spy.cpp harness/veth.cpp ../backends/rdma.cpp)
target_link_libraries(rdma_tests PRIVATE backend_harness rdma_site)
foreach(call ibv_open_device ibv_query_device ibv_create_qp ibv_reg_mr_iova2)
  target_link_options(rdma_tests PRIVATE LINKER:--wrap=${call})
endforeach()

set(suites device faults)
if(HEADRACE_BUILD_BENCH)
  list(APPEND suites tools)
  headrace_add_rdma_test(no_device no_device)
endif()

# Programs that are not run keep their targets, so that they are still linted.
if(HEADRACE_RDMA_TESTS STREQUAL "all")
  headrace_add_rdma_test(conformance rdma rdma_tcp)
  headrace_add_rdma_test(specifics ${suites})
  add_dependencies(tests conformance_rdma conformance_rdma_tcp rdma_tests)
elseif(HEADRACE_RDMA_TESTS STREQUAL "short")
  headrace_add_rdma_test(short short)
  add_dependencies(tests rdma_tests)
  set_target_properties(conformance_rdma conformance_rdma_tcp PROPERTIES EXCLUDE_FROM_ALL ON)
elseif(HEADRACE_RDMA_TESTS STREQUAL "none")
  set_target_properties(conformance_rdma conformance_rdma_tcp rdma_tests rdma_site PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  message(FATAL_ERROR "HEADRACE_RDMA_TESTS must be all, short or none, not '${HEADRACE_RDMA_TESTS}'")
endif()

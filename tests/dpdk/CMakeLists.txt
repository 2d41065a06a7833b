option(HEADRACE_TEST_DPDK "Test the DPDK transport on real drivers" ON)
if(NOT HEADRACE_TEST_DPDK)
  return()
endif()

# Further arguments are those of `run`.
function(headrace_add_dpdk_test name)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS dpdk TIMEOUT 120 SKIP_RETURN_CODE 77
                                          FAIL_REGULAR_EXPRESSION "No test cases matched")
endfunction()

# As headrace_add_topics, but through `run`.
function(headrace_add_dpdk_topics executable prefix)
  foreach(source IN LISTS ARGN)
    get_filename_component(topic ${source} NAME_WE)
    headrace_add_dpdk_test(${prefix}.${topic} $<TARGET_FILE:${executable}> --filenames-as-tags "[#${topic}]")
  endforeach()
  add_dependencies(${executable} dpdk_plugin)
  add_dependencies(tests ${executable})
endfunction()

if(NOT headrace_dpdk_FOUND)
  headrace_add_dpdk_test(dpdk.unbuilt --unbuilt "${headrace_dpdk_MISSING}")
  return()
endif()

# With only these drivers, the EAL also starts much sooner.
get_filename_component(dpdk_library_dir ${HEADRACE_RTE_EAL_LIBRARY} DIRECTORY)
set(archives eal kvargs telemetry ring rcu mempool mbuf net meter ethdev pci hash gso mempool_ring bus_vdev bus_pci
             net_memif net_af_packet net_tap net_virtio)
if(EXISTS ${dpdk_library_dir}/librte_log.a)
  list(APPEND archives log)
endif()
list(TRANSFORM archives REPLACE ".+" "librte_\\0.a")
list(JOIN archives ":" private_archives)
list(TRANSFORM archives PREPEND ${dpdk_library_dir}/)
foreach(archive IN LISTS archives)
  if(NOT EXISTS ${archive})
    headrace_add_dpdk_test(dpdk.unbuilt --unbuilt "the DPDK tests need ${archive}")
    return()
  endif()
endforeach()

add_library(dpdk_plugin MODULE plugin/plugin.cpp)
target_link_libraries(dpdk_plugin PRIVATE -Wl,--whole-archive ${archives} -Wl,--no-whole-archive
                                          test_options test_library headrace::dpdk numa bsd ${CMAKE_DL_LIBS})
# The library's statics are the program's where that has them, and otherwise each copy's own.
target_compile_options(test_library_options INTERFACE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
target_compile_options(dpdk_plugin PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
target_link_options(dpdk_plugin PRIVATE LINKER:--exclude-libs,${private_archives} LINKER:--as-needed)
# A sanitizer's runtime is in the program.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_link_options(dpdk_plugin PRIVATE LINKER:--no-undefined)
endif()

file(GENERATE OUTPUT plugin_path.cpp
     CONTENT "extern \"C\" const char* const headrace_dpdk_plugin_path = \"$<TARGET_FILE:dpdk_plugin>\";\n")
add_library(dpdk_harness OBJECT harness/backends.cpp harness/bridge.cpp ${CMAKE_CURRENT_BINARY_DIR}/plugin_path.cpp)
target_link_libraries(dpdk_harness PUBLIC test_support ${CMAKE_DL_LIBS})
target_link_options(dpdk_harness INTERFACE LINKER:--export-dynamic)

get_target_property(contracts suite_contracts SOURCES)
foreach(name dpdk dpdk_tcp dpdk_lossy)
  add_executable(conformance_${name} ../backends/${name}.cpp)
  target_link_libraries(conformance_${name} PRIVATE backend_harness dpdk_harness suite_contracts)
  headrace_add_dpdk_topics(conformance_${name} ${name} ${contracts})
endforeach()
target_link_libraries(conformance_dpdk PRIVATE suite_huge)
headrace_add_dpdk_topics(conformance_dpdk dpdk four_gibibytes)

# The feed's cases join its other tests, which have its fixture.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  target_sources(feed_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/dpdk_feed.cpp)
  target_link_libraries(feed_tests PRIVATE dpdk_harness)
  add_dependencies(feed_tests dpdk_plugin)
  headrace_add_dpdk_test(dpdk.feed $<TARGET_FILE:feed_tests> --filenames-as-tags "[#dpdk_feed]")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/dpdk_feed\\.cpp$")
add_executable(dpdk_tests ${sources} harness/sharing.cpp ../rdma/harness/exchange.cpp)
target_link_libraries(dpdk_tests PRIVATE dpdk_harness)
add_subdirectory(module)
list(FILTER sources EXCLUDE REGEX "/pci\\.cpp$")
headrace_add_dpdk_topics(dpdk_tests dpdk ${sources})

add_subdirectory(drivers)

if(HEADRACE_RDMA_TESTS STREQUAL "all")
  headrace_add_dpdk_test(dpdk.pci --guest $<TARGET_FILE:dpdk_tests> [guest])
  set_tests_properties(dpdk.pci PROPERTIES TIMEOUT 600 LABELS "dpdk;guest" RESOURCE_LOCK guest COST 90)
  add_dependencies(guest_tests dpdk_tests)
endif()

# A program gets the shim by having this folder in LD_LIBRARY_PATH.
add_library(fabric_shim SHARED endpoint.cpp provider.cpp)
set_target_properties(fabric_shim PROPERTIES OUTPUT_NAME fabric SOVERSION 1
                                             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(fabric_shim PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fabric_shim PRIVATE headrace::fabric headrace_warnings)
target_compile_definitions(fabric_shim PRIVATE HEADRACE_REAL_LIBFABRIC="${HEADRACE_REAL_LIBFABRIC}")
target_compile_options(fabric_shim PRIVATE -O1 -g1)

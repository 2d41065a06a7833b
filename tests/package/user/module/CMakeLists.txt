# A shared object that is built as a Python extension is. It names the two targets in the other order.
find_package(headrace 0.1 REQUIRED COMPONENTS tcp feed auth separate)

add_library(module MODULE ../main.cpp)
target_compile_definitions(module PRIVATE USE_TCP)
target_include_directories(module PRIVATE ${POISON_DIR})
target_link_libraries(module PRIVATE headrace::separate headrace::tcp)
target_link_options(module PRIVATE LINKER:--no-undefined)

# A project of its own, so that against.py can build the same program with any revision's sources.
cmake_minimum_required(VERSION 3.22)
project(instructions LANGUAGES CXX)

add_subdirectory(${HEADRACE_SOURCE} headrace)
add_executable(header_only main.cpp)
target_link_libraries(header_only PRIVATE headrace::tcp)
add_executable(separate main.cpp)
target_link_libraries(separate PRIVATE headrace::tcp headrace::separate)

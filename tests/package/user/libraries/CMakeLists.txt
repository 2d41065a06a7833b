# A user's libraries that keep headrace private, and a program that gets it only through each of them.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(type IN ITEMS STATIC OBJECT)
  string(TOLOWER ${type} name)
  add_library(${name}_feeder ${type} ../feeds.cpp)
  target_link_libraries(${name}_feeder PRIVATE headrace::separate headrace::feed headrace::auth)
  add_executable(${name}_program ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_libraries(${name}_program PRIVATE ${name}_feeder)
endforeach()
target_link_libraries(static_feeder PRIVATE headrace::tcp)
target_compile_definitions(static_feeder PRIVATE USE_TCP)
# An object library compiles a copy of its own, so it may differ from the other targets.
target_compile_definitions(object_feeder PRIVATE _GLIBCXX_USE_CXX11_ABI=0)

# The archive is complete, as a build without CMake needs it to be.
add_executable(archive_program ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
add_dependencies(archive_program static_feeder)
target_link_libraries(archive_program PRIVATE $<TARGET_FILE:static_feeder> uring crypto pthread dl)

# The flags of these two rule out the compiled library. They are only configured.
add_executable(by_definition ../feeds.cpp)
target_compile_definitions(by_definition PRIVATE _GLIBCXX_DEBUG)
target_link_libraries(by_definition PRIVATE headrace::separate headrace::auth)
add_library(old_strings INTERFACE)
target_compile_options(old_strings INTERFACE -D_GLIBCXX_USE_CXX11_ABI=0)
add_executable(by_option ../feeds.cpp)
target_link_libraries(by_option PRIVATE headrace::separate headrace::auth old_strings)

# CMake refuses these if the library depends on a target that nobody exports.
install(TARGETS static_feeder EXPORT feederTargets)
install(EXPORT feederTargets DESTINATION share/cmake/feeder)
if(TARGET headrace_separate)
  export(EXPORT headraceTargets NAMESPACE headrace:: FILE headraceTargets.cmake)
endif()
export(EXPORT feederTargets)

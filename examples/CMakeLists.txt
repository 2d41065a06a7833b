add_executable(hello hello.cpp)
add_executable(stream_files stream_files/main.cpp)
foreach(example hello stream_files)
  target_link_libraries(${example} PRIVATE headrace::tcp headrace_warnings)
endforeach()

if(HEADRACE_BUILD_TESTS)
  foreach(class Hello StreamFiles)
    headrace_add_program_test(tests/examples_test.py ${class})
  endforeach()
endif()

add_executable(feed_files feed_files/main.cpp)
target_link_libraries(feed_files PRIVATE headrace::tcp headrace_warnings)

if(HEADRACE_BUILD_TESTS)
  headrace_add_program_test(tests/feed_files_test.py FeedFiles)
endif()

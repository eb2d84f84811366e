# The project of docs/tutorial.md. It knows nothing of covey.
cmake_minimum_required(VERSION 3.20)
project(tutorial C)
enable_testing()

foreach(name average gcd)
  add_executable(test_${name} test_${name}.c ${name}.c)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

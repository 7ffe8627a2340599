cmake_minimum_required(VERSION 3.18)
project(kvbus LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(KVBUS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS kvbus/native/*.cpp)
# No STABLE_ABI: reading a list through it is five times slower.
nanobind_add_module(_native NOMINSIZE LTO ${sources})
target_include_directories(_native PRIVATE kvbus/native)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)

if(KVBUS_SANITIZE)
  target_compile_options(_native PRIVATE -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_definitions(_native PRIVATE _GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS _native LIBRARY DESTINATION kvbus/native)

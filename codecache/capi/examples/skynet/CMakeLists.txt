cmake_minimum_required(VERSION 3.16)
project(skynet CXX)

find_package(exuvia 0.1 REQUIRED)
find_package(asmjit REQUIRED)
find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(Threads REQUIRED)

add_executable(skynet main.cpp)
target_compile_features(skynet PRIVATE cxx_std_17)
target_link_libraries(skynet PRIVATE exuvia::exuvia asmjit::asmjit Boost::context Threads::Threads)

cmake_minimum_required(VERSION 3.25)
project(octomoe_example LANGUAGES C)

find_package(octomoe 0.1 REQUIRED)
add_executable(example example.c)
target_link_libraries(example PRIVATE octomoe::octomoe)

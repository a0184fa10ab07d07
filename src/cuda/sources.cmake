target_sources(octomoe PRIVATE src/cuda/absent.cpp)

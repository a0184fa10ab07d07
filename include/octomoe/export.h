#pragma once

/* Marks what liboctomoe exports; everything else is hidden. */
#define OCTOMOE_API __attribute__((visibility("default")))

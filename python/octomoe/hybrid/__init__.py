"""One layer's experts, some on a GPU and the rest in host memory."""

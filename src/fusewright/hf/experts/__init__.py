"""Before compiling: a model's experts and routers, found by what they compute."""

"""The one reader of PTX outside the simulator, and the rewrites that follow LLVM."""

"""The GPU's back end: lowers the middle IR to what LLVM's NVPTX target and inline PTX can say."""

"""The model runner. A step fills the batch, runs the features and the graph, and samples."""

"""SavedModel, ONNX and LiteRT. It is handed a `Servable`, and knows nothing of policies."""

"""What ONNX and TensorFlow Lite share: cells written as plain operators, and the operators around a layer."""

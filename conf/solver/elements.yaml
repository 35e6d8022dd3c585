# Adaptive high-order finite elements, for steady second-order problems on shapes and boxes.
name: elements

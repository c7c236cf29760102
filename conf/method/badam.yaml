# One layer trains at a time; with method.mode=ratio, a window of every tensor.
name: badam

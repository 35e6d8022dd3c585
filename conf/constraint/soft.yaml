# Every condition is a penalty.
name: soft

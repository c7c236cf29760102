# Every weight trains.
name: full

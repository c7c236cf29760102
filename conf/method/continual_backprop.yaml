# Every weight trains, and the least useful MLP units are replaced now and then.
name: continual_backprop

# Any of PEFT's weight adapters. Set method.type, and its fields under method.options.
name: peft

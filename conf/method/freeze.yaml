# Only some layers train: by default the last two. Set method.layers, modules and extra_modules.
name: freeze

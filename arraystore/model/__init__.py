"""What all formats share: the node contract, element types, attributes, references and parts."""

# fulgurite train resume=outputs/RUN callbacks=none
{}
